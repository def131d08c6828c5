"""Sets of JSON values, and their unions, intersections and complements."""
