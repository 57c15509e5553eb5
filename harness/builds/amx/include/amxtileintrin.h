/* Found before GCC's header of this name, whose _tile_loadconfig tells the optimiser that it reads 8 of its 64 bytes. */
#define _tile_loadconfig _tile_loadconfig_as_shipped
#include_next <amxtileintrin.h>
#undef _tile_loadconfig

#define _tile_loadconfig(config) __asm__ volatile("ldtilecfg\t%X0" : : "m"(*(const char(*)[64])(config)))
