---
# Once an upgrade has begun, a new snapshot would record its damage as the way that things were.
- name: See whether an earlier run began the upgrade
  ansible.builtin.stat:
    path: "{{ gpuwatchd_record }}/begun"
  register: gpuwatchd_begun

- name: Record how the host works now
  when: not gpuwatchd_begun.stat.exists
  block:
    - name: Take the snapshot
      ansible.builtin.command:
        argv: "{{ [gpuwatchd_command, 'snapshot', gpuwatchd_before] + gpuwatchd_snapshot_options }}"
      vars:
        gpuwatchd_snapshot_options: "{{ gpuwatchd_probe_options + ['--wait', gpuwatchd_upgrade_wait | default('10m')] }}"
      register: gpuwatchd_snapshot
      changed_when: true
      failed_when: gpuwatchd_snapshot.rc not in [0, 1]

    - name: Delete a snapshot that lacks a GPU
      ansible.builtin.command:
        argv: ["{{ gpuwatchd_command }}", snapshot, --delete, "{{ gpuwatchd_before }}"]
      when: gpuwatchd_snapshot.rc == 1
      changed_when: true

    - name: Stop before changing a host that could not be measured
      ansible.builtin.fail:
        msg: "A GPU is busy, paused or broken, so nothing was upgraded. {{ gpuwatchd_snapshot.stdout }}"
      when: gpuwatchd_snapshot.rc == 1

    - name: Note that the upgrade has begun
      ansible.builtin.copy:
        content: "{{ gpuwatchd_before }}\n"
        dest: "{{ gpuwatchd_record }}/begun"
        mode: "0644"
