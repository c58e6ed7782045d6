"""The spec against outside references and values worked out by hand."""
