# yaml-language-server: $schema=../schemas/recipe.schema.json
# A fragment: what the GPU recipes share. It has not been run, since none of them has.
# Clients call the alias llm.primary on the built-in router, which `anvil-serving router up` starts.
version: 1
routes:
  llm.primary: {serves: [primary]}
router:
  kind: builtin
  url: http://127.0.0.1:8080
