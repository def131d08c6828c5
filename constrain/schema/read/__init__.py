"""From a document or a Python type to terms: drafts, references and keywords."""
