"""Tables, plots and traces of a plan. No torch."""
