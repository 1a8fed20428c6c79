"""The placeholder manager holds capacity on the backend for the members of gangs."""
