"""One module per model, each with a subclass of `Table`. They are found by being here."""
