// Fills a tile configuration as ggml does. A compiler that drops the last store leaves its text out of the object.
#if defined(__x86_64__) && (__has_include(<amxtileintrin.h>) || __has_include(<amxintrin.h>))
#include <immintrin.h>

__attribute__((target("amx-tile"))) void configure() {
    alignas(64) char config[64] = {1};
    __builtin_memcpy(config + 56, "LAST8SET", 8);
    _tile_loadconfig(config);
}
#else
extern const char without_amx[] = "LAST8SET";
#endif
