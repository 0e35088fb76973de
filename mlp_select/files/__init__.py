"""Reading and writing files within limits, without knowing what they mean."""
