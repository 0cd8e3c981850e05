"""From a file in any dialect to the lifted graph."""
