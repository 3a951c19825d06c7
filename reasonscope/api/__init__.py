"""The Python API. Users reach it as `reasonscope.load`, `reasonscope.run` and so on."""
