from tests.support.programs import require_module

require_module("torch")
require_module("gymnasium")
