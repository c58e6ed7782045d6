"""`convert`, `inspect` and `report`."""
