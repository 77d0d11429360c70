-- What a program finds without requiring it.

-- The types come first, so that they get the same numbers in every state.
local types = require('internal.types')
require('internal.search')
for _, extension in ipairs({'string', 'table', 'os'}) do require('internal.' .. extension) end
-- A tuple may hold values of these types, which need their metatables.
for _, module in ipairs({'decimal', 'uuid', 'datetime'}) do require(module) end

ffi, utf8 = nil, require('utf8')
box = {
    NULL = types.NULL,
    error = require('internal.error').box_error,
    tuple = require('internal.tuple').box_tuple,
}
package.loaded.box = box
