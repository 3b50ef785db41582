---
- name: See whether Python can make virtual environments
  ansible.builtin.command: python3 -I -c "import ensurepip"
  register: gpuwatchd_ensurepip
  changed_when: false
  failed_when: false
  check_mode: false

- name: Install the part of Python that Debian leaves out
  ansible.builtin.apt:
    name: python3-venv
    update_cache: true
  when:
    - gpuwatchd_ensurepip.rc != 0
    - not gpuwatchd_python
    - ansible_facts['os_family'] == 'Debian'

# Only the installer can tell whether it would change anything.
- name: Install or upgrade the service
  ansible.builtin.include_tasks: install.yml
  when: not ansible_check_mode
