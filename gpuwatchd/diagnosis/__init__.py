"""Pure functions that judge evidence (probe results, readings and logs) and give findings and health."""
