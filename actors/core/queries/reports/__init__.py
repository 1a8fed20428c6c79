"""A partition in the JSON of YuniKorn's REST API, for the routes under /ws/v1."""
