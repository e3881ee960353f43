- id: anvil-serving-validate
  name: validate anvil-serving recipes
  description: Checks recipes and campaigns. Give `args` to name other folders, or to add --strict.
  entry: anvil-serving recipe validate
  language: python
  # A change to a base or a diff can break a recipe that was not touched, so the whole folder is checked.
  args: [recipes]
  pass_filenames: false
  always_run: true
