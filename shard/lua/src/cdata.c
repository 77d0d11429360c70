/* LuaJIT's C API can neither make a cdata nor tell its type, so these use its own headers. */

#include "lj_cdata.h"
#include "lj_state.h"

static void *push(lua_State *L, GCcdata *cdata)
{
	setcdataV(L, L->top, cdata);
	incr_top(L);
	lj_gc_check(L);
	return cdataptr(cdata);
}

void *roundhouse_cdata_push(lua_State *L, uint32_t type, uint32_t size)
{
	return push(L, lj_cdata_new_(L, type, size));
}

/* For a struct that ends in an array of variable length. */
void *roundhouse_cdata_push_variable(lua_State *L, uint32_t type, uint32_t size)
{
	return push(L, lj_cdata_newv(L, type, size, CT_MEMALIGN));
}

/* The value at `index` must be a cdata. */
void *roundhouse_cdata_get(lua_State *L, int index, uint32_t *type)
{
	GCcdata *cdata = cdataV(index > 0 ? L->base + index - 1 : L->top + index);
	*type = cdata->ctypeid;
	return cdataptr(cdata);
}
