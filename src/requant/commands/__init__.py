"""`verify`, `eval`, `bench` and `race`: the commands that run models and change none."""
