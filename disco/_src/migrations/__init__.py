"""All that reads the files of an earlier release. No other package knows of one."""
