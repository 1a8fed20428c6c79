"""One trace per task: ids and names in `spans`, the rest behind `tracer`."""
