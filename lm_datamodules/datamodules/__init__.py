"""The classes that users build: corpora, stages, curricula and presets."""
