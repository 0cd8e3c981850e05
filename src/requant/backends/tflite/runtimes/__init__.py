"""The vendors' runtimes and compilers that read these files."""
