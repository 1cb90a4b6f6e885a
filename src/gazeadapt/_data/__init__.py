"""From any loader to `Batch(inputs, label, metadata)`, and sampling."""
