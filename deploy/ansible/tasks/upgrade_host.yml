---
- name: Make a folder for this upgrade's record
  ansible.builtin.file:
    path: "{{ gpuwatchd_record }}"
    state: directory
    mode: "0755"

- name: Take the host out of use
  ansible.builtin.include_tasks: "{{ gpuwatchd_upgrade_drain_tasks }}"
  when: gpuwatchd_upgrade_drain_tasks is defined

- name: Take the snapshot, unless the host has been changed since one was taken
  ansible.builtin.include_tasks: snapshot.yml

- name: Upgrade with the GPUs let go
  block:
    - name: Pause gpuwatchd, so that the driver can be unloaded
      ansible.builtin.command:
        argv:
          - "{{ gpuwatchd_command }}"
          - pause
          - --name=upgrade
          - --reason={{ gpuwatchd_upgrade_name }}
          # So that a host which the controller lost does not stay unwatched.
          - --for={{ gpuwatchd_upgrade_pause | default('4h') }}
      changed_when: true

    - name: Upgrade the packages
      ansible.builtin.package:
        name: "{{ gpuwatchd_upgrade_packages }}"
        state: "{{ gpuwatchd_upgrade_package_state | default('present') }}"
      when: gpuwatchd_upgrade_packages is defined

    - name: Run the site's upgrade
      ansible.builtin.include_tasks: "{{ gpuwatchd_upgrade_tasks }}"
      when: gpuwatchd_upgrade_tasks is defined

    - name: Run the handlers that it notified
      ansible.builtin.meta: flush_handlers

    - name: Reboot
      ansible.builtin.reboot:
        msg: Reboot for the upgrade {{ gpuwatchd_upgrade_name }}
        reboot_timeout: "{{ gpuwatchd_upgrade_reboot_timeout | default(1800) }}"
      when: gpuwatchd_upgrade_reboot | default(true) | bool

  always:
    # A paused GPU is not measured.
    - name: Resume gpuwatchd
      ansible.builtin.command:
        argv: ["{{ gpuwatchd_command }}", resume, --name=upgrade]
      changed_when: true

- name: Compare with the snapshot
  ansible.builtin.include_tasks: compare.yml

- name: Put the host back in use
  ansible.builtin.include_tasks: "{{ gpuwatchd_upgrade_resume_tasks }}"
  when: gpuwatchd_upgrade_resume_tasks is defined

- name: Note that this host is finished
  ansible.builtin.copy:
    content: "{{ gpuwatchd_verdict }}\n"
    dest: "{{ gpuwatchd_record }}/passed"
    mode: "0644"
