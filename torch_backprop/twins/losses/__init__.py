"""The functionals of the losses."""
