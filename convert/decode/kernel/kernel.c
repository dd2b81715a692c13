/* One image's way through the other files. */
#include "kernel.h"

#include "baseline.h"
#include "progressive.h"
#include "resize.h"

#define HAS __builtin_cpu_supports

__attribute__((target("arch=x86-64"))) int32_t kernel_vector_bits(void)
{
    if (!(HAS("avx2") && HAS("bmi") && HAS("bmi2")))
        return 0;
    return HAS("avx512bw") && HAS("avx512vl") && HAS("avx512vbmi") && HAS("avx512vbmi2") &&
                   HAS("avx512vnni")
               ? 512
               : 256;
}

bool kernel_summarize(const uint8_t *data, size_t size, Summary *summary)
{
    Header h;
    bool taken = read_header(data, size, &h);
    *summary =
        (Summary){h.width, h.height, h.components, h.is_progressive, h.has_exif, h.has_metadata};
    return taken;
}

size_t kernel_decoder_size(void) { return sizeof(Baseline) + CACHE_LINE; }

size_t kernel_decode(void *decoder, const uint8_t *data, size_t size, const Request *request)
{
    Header h;
    Arena arena = {0};
    Strips *strips = NULL;
    const uint8_t *marker = NULL;
    if (read_header(data, size, &h) && (!request || (strips = strips_create(&arena, &h, request))))
        marker = h.is_progressive ? decode_progressive(&arena, &h, strips)
                                  : decode_baseline(first_line(decoder), &arena, &h, strips);
    free_all(&arena);
    return marker && marker[1] == END_OF_IMAGE ? (size_t)(marker + 2 - data) : 0;
}

bool kernel_resize(const Image *from, const Request *request)
{
    Arena arena = {0};
    Resizer *r = resizer_create(&arena, request, from->width, from->height, from->channels);
    if (r)
        resizer_take_image(r, from);
    free_all(&arena);
    return r;
}
