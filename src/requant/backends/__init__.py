"""A folder for each consumer of results. Only this package knows which one a run is for."""
