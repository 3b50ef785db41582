---
# Only the installer's own task counts as a change: the rest is scratch work that is removed again.
- name: Install from a copy of the source
  block:
    - name: Make a scratch file on the controller
      ansible.builtin.tempfile:
        suffix: -gpuwatchd.tar.gz
      delegate_to: localhost
      become: false
      register: gpuwatchd_archive
      changed_when: false

    - name: Pack the chosen version # noqa: command-instead-of-module
      ansible.builtin.command:
        argv:
          - git
          - archive
          - --output={{ gpuwatchd_archive.path }}
          - --end-of-options
          - "{{ gpuwatchd_version }}"
          - gpuwatchd
          - scripts/install-service
          - LICENSE
          - README.md
          - pyproject.toml
        chdir: "{{ gpuwatchd_source }}"
      delegate_to: localhost
      become: false
      changed_when: false

    - name: Make a scratch folder on the host
      ansible.builtin.tempfile:
        state: directory
        suffix: -gpuwatchd
      register: gpuwatchd_scratch
      changed_when: false

    - name: Unpack the source
      ansible.builtin.unarchive:
        src: "{{ gpuwatchd_archive.path }}"
        dest: "{{ gpuwatchd_scratch.path }}"
      changed_when: false
      diff: false

    - name: Write the configuration for the installer to try
      ansible.builtin.copy:
        content: "# Written by Ansible, from gpuwatchd_config.\n{{ gpuwatchd_config | gpuwatchd_toml }}"
        dest: "{{ gpuwatchd_scratch.path }}/config.toml"
        mode: "{{ '0640' if gpuwatchd_config_private | bool else '0644' }}"
      when: gpuwatchd_config | length > 0
      changed_when: false
      diff: false

    - name: Try the version and the configuration, then put them in place
      ansible.builtin.command:
        argv: "{{ gpuwatchd_installer + (gpuwatchd_config_options if gpuwatchd_config else []) }}"
      vars:
        gpuwatchd_installer:
          - bash
          - "{{ gpuwatchd_scratch.path }}/scripts/install-service"
          - --json
          - "{{ '--docker' if gpuwatchd_docker | bool else '--no-docker' }}"
          - "{{ '--apptainer' if gpuwatchd_apptainer | bool else '--no-apptainer' }}"
        gpuwatchd_config_options:
          - --replace-config
          - --config={{ gpuwatchd_scratch.path }}/config.toml
      environment: "{{ gpuwatchd_pip_environment | combine({'PYTHON': gpuwatchd_python}) }}"
      register: gpuwatchd_install
      changed_when: (gpuwatchd_install.stdout | default('{}', true) | from_json).changed | default(false)
      failed_when: >-
        gpuwatchd_install.rc not in ([0] if gpuwatchd_fail_on_warnings | bool else [0, 1])
        or not gpuwatchd_install.stdout

    - name: Show what is missing
      ansible.builtin.debug:
        msg: "{{ item.severity }}: {{ item.summary }}. {{ item.advice }}"
      loop: "{{ (gpuwatchd_install.stdout | from_json).problems }}"
      loop_control:
        label: "{{ item.environment or 'host' }}"

  always:
    - name: Remove the scratch folder
      ansible.builtin.file:
        path: "{{ gpuwatchd_scratch.path }}"
        state: absent
      when: gpuwatchd_scratch.path is defined
      changed_when: false

    - name: Remove the scratch file
      ansible.builtin.file:
        path: "{{ gpuwatchd_archive.path }}"
        state: absent
      delegate_to: localhost
      become: false
      when: gpuwatchd_archive.path is defined
      changed_when: false
