"""One reader for each way of describing a model. All give a `Description`."""
