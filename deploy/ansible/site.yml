---
- name: Install, upgrade and configure gpuwatchd
  hosts: "{{ gpuwatchd_hosts | default('gpu') }}"
  become: true
  roles:
    - gpuwatchd
