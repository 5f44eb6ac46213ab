"""From a config to the parts of a run. Nothing below this folder is given a whole config."""
