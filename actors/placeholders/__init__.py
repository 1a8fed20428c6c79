"""The placeholder manager holds room on the backend for the members of gangs."""
