"""The norms. `plan.py` picks among three ways to walk the input: by rows, by columns and by planes."""
