"""Load a training config from files, mappings and overrides. Start with `loading.py`.

layers    what a config is made of
parser    the settings that it may hold
loading   merges the layers, and builds the DataModule
named     overrides of one stage or corpus by its name
run       what its `trainer` section means for a plan
secrets   keeps the credentials in URLs out of saved configs
mistakes  says in one line why the parser refused it, with `places` and `schema`
building  does the same for a constructor's error
"""
