"""The fault injector, for the faults that checks declare and for those of the walk and the sweep."""
