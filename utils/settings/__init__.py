"""From the command line and YAML files to the values of flags."""
