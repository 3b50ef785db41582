"""The HTML report in a real browser."""

import re

from gpuwatchd.upgrade.comparison import compare
from gpuwatchd.upgrade.html import render_html
from tests.e2e.browser import render
from tests.support.upgrade import result, run, slowed, snapshot, timing

HOSTILE = '<img src=x onerror="document.title=1"><script>document.title=2</script>'


def test_it_needs_no_other_file_plots_each_ratio_and_keeps_text_as_text(tmp_path):
    fast = "gemm/throughput-fp16"
    before = snapshot(run(timing(), timing(key=fast), result()))
    after = snapshot(
        run(timing(slowed(2)), timing(slowed(0.5), fast), result(outcome="crash", message=HOSTILE)),
        name=HOSTILE,
    )
    page = tmp_path / "report.html"
    page.write_text(render_html(compare(before, after, 0.05)))
    shown = render(page)
    assert (shown.console, re.findall("<(?:img|script|link)", shown.dom)) == ([], [])
    assert ("<h1>regressed</h1>" in shown.dom, "&lt;script&gt;" in shown.dom) == (True, True)
    slower, faster = map(float, re.findall(r'<circle cx="([\d.]+)"', shown.dom))
    [unchanged] = re.findall(r'class="tick" x="([\d.]+)"[^>]*>1<', shown.dom)
    assert slower < float(unchanged) < faster
