-- What a program finds without requiring it.

-- The types come first, so that they get the same numbers in every state.
local types = require('internal.types')
require('internal.search')

ffi = nil
box = {
    NULL = types.NULL,
    error = require('internal.error').box_error,
    tuple = require('internal.tuple').box_tuple,
}
package.loaded.box = box
