---
argument_specs:
  main:
    short_description: Install, upgrade and configure the gpuwatchd service
    options:
      gpuwatchd_source:
        type: path
        description: A git clone of gpuwatchd on the controller.
      gpuwatchd_version:
        type: str
        description: The commit, branch or tag to install.
      gpuwatchd_config:
        type: dict
        description: The configuration file's content.
      gpuwatchd_config_private:
        type: bool
        description: Hide the configuration file from the host's users.
      gpuwatchd_docker:
        type: bool
        description: Let the service use Docker, which is root-equivalent.
      gpuwatchd_apptainer:
        type: bool
        description: Let the service start containers in user namespaces.
      gpuwatchd_python:
        type: str
        description: The Python, 3.10 or newer, to build the service on.
      gpuwatchd_pip_environment:
        type: dict
        description: Variables for pip.
      gpuwatchd_fail_on_warnings:
        type: bool
        description: Fail a host on which an environment lacks something.
