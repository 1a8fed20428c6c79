"""What crosses a boundary: messages, resources, schemas and the backend interface."""
