"""Sets runs beside the reference's, a baseline's or another engine's, and adds them up."""
