"""Write Bulkhead agents and tools in Python: a thin layer over the generated `wit_world`."""
