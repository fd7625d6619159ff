"""From the text of a document to a checked workflow, and the expression language."""
