/* A libFuzzer target for the JPEG kernel. tools/fuzz builds and runs it.
 *
 * Beyond the sanitizers, it holds that a file's pixels do not depend on its neighbours in the batch
 * or on what the memory held before, and that a file which decodes also passes the check. */
#include <stdlib.h>
#include <string.h>

#include "kernel.h"

enum { COPIES = 5, MOST_PIXELS = 1 << 18 };

static Request request_for(const uint8_t *data, size_t size, const Summary *s,
                           const uint8_t *choice)
{
    int orientation = 1 + choice[0] % 8, channels = choice[0] & 8 ? 1 : 3;
    int width = orientation >= 5 ? s->height : s->width,
        height = orientation >= 5 ? s->width : s->height;
    Request r = {.data = data, .size = size, .channels = channels, .orientation = orientation};
    r.source_left = choice[1] % width;
    r.source_top = choice[2] % height;
    r.source_width = width - r.source_left;
    r.source_height = height - r.source_top;
    r.width = choice[0] & 16 ? r.source_width : 1 + choice[3] % 70;
    r.height = choice[0] & 16 ? r.source_height : 1 + choice[4] % 70;
    bool planar = choice[0] & 32;
    r.pixel_stride = planar ? 1 : channels;
    r.row_stride = r.pixel_stride * r.width;
    r.channel_stride = planar ? r.width * r.height : choice[0] & 64 ? -1 : 1;
    return r;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    Summary summary;
    if (!kernel_summarize(data, size, &summary) ||
        (int64_t)summary.width * summary.height > MOST_PIXELS)
        return 0;
    /* The last bytes choose the request. They may follow the end marker, where any value is valid.
     */
    Request requests[COPIES + 2], wanted = request_for(data, size, &summary, data + size - 5);
    size_t bytes = (size_t)(wanted.width * wanted.height * wanted.channels);
    uint8_t *pixels[COPIES];
    for (int i = 0; i < COPIES; i++) {
        requests[i] = wanted;
        pixels[i] = memset(malloc(bytes), i, bytes);
        requests[i].pixels = pixels[i] + (wanted.channel_stride < 0 ? wanted.channels - 1 : 0);
    }
    requests[COPIES] = requests[COPIES + 1] = wanted;
    kernel_decode(requests, COPIES + 2);
    for (int i = 0; i < COPIES; i++)
        if (requests[i].done != requests[0].done ||
            (requests[i].done && (memcmp(pixels[i], pixels[0], bytes) || !requests[COPIES].done)))
            abort();
    for (int i = 0; i < COPIES; i++)
        free(pixels[i]);
    return 0;
}
