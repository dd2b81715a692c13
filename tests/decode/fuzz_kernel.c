/* A libFuzzer target for the JPEG kernel. tools/fuzz builds and runs it.
 *
 * An input is a few files end to end, which one decoder takes in turn. Beyond the sanitizers:
 * - libjpeg-turbo does not object to a file that the kernel decodes or passes.
 * - The kernel's pixels are libjpeg-turbo's, once those are turned here and then resized.
 * - A file that decodes also passes the check, and no file's result depends on those before it.
 * - The encoder gives libjpeg-turbo's scan, for pixels that are the input's own bytes. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>

#include "kernel.h"

#define REQUIRE(condition) ((condition) ? (void)0 : abort())

/* TurboJPEG's stable interface, so that only its library is needed. A warning also returns -1. */
enum { TJ_BGR = 1, TJ_GRAY = 6, TJ_420 = 2, TJ_ACCURATE = 4096 };
void *tjInitCompress(void), *tjInitDecompress(void);
int tjDecompress2(void *, const uint8_t *, unsigned long, uint8_t *, int, int, int, int, int);
int tjCompress2(void *, const uint8_t *, int, int, int, int, uint8_t **, unsigned long *, int, int,
                int);
int tjDestroy(void *);
void tjFree(uint8_t *);

enum { MOST_FILES = 4, MOST_PIXELS = 1 << 18, CHOICES = 8 };

static size_t bytes_of(const Image *image)
{
    return (size_t)(image->width * image->height * image->channels);
}

static uint8_t *sample(const Image *image, int x, int y, int c)
{
    return image->pixels + y * image->row_stride + x * image->pixel_stride +
           c * image->channel_stride;
}

typedef enum { BGR, RGB, PLANAR } Layout;

static Image image_of(int width, int height, int channels, Layout layout)
{
    Image image = {NULL, width * channels, channels, 1, height, width, channels};
    if (layout == PLANAR)
        image = (Image){NULL, width, 1, width * height, height, width, channels};
    image.pixels = memset(malloc(bytes_of(&image)), 0x5A, bytes_of(&image));
    if (layout == RGB) {
        image.pixels += channels - 1;
        image.channel_stride = -1;
    }
    return image;
}

static uint8_t *memory_of(const Image *image)
{
    return image->pixels - (image->channel_stride < 0 ? image->channels - 1 : 0);
}

/* The same memory, with other strides. */
static Image upright(Image image, int turn)
{
    if (turn >= 5)
        image = (Image){image.pixels, image.pixel_stride, image.row_stride, image.channel_stride,
                        image.width,  image.height,       image.channels};
    if (turn == 2 || turn == 3 || turn == 6 || turn == 7) {
        image.pixels = sample(&image, image.width - 1, 0, 0);
        image.pixel_stride = -image.pixel_stride;
    }
    if (turn == 3 || turn == 4 || turn == 7 || turn == 8) {
        image.pixels = sample(&image, 0, image.height - 1, 0);
        image.row_stride = -image.row_stride;
    }
    return image;
}

static bool decode_with_the_library(const uint8_t *data, size_t size, const Image *into)
{
    void *library = tjInitDecompress();
    int status = tjDecompress2(library, data, size, into->pixels, into->width, 0, into->height,
                               into->channels == 1 ? TJ_GRAY : TJ_BGR, TJ_ACCURATE);
    tjDestroy(library);
    return status == 0;
}

static void compare_decoders(void *decoder, const uint8_t *data, size_t size)
{
    Summary s;
    if (!kernel_summarize(data, size, &s) || (int64_t)s.width * s.height > MOST_PIXELS)
        return;
    /* The last bytes choose the request. After the end marker, any value is valid. */
    const uint8_t *choice = data + size - CHOICES;
    const int turn = 1 + choice[0] % 8, channels = choice[0] & 8 ? 1 : 3;
    const int reduction = s.width < 8 && s.height < 8 ? 1 : 1 << most(choice[1] % 8 - 4, 0);
    const Layout layout = (Layout)(choice[1] / 8 % 3);
    Image stored =
        image_of(divide_up(s.width, reduction), divide_up(s.height, reduction), channels, BGR);
    Image whole = upright(stored, turn);
    Request r = {.orientation = turn, .reduction = reduction, .antialias = choice[0] >> 4 & 1};
    if (choice[0] & 32) {
        r.left = choice[2] % whole.width;
        r.top = choice[3] % whole.height;
    }
    r.width = whole.width - r.left - (choice[0] & 64 ? choice[4] % (whole.width - r.left) : 0);
    r.height = whole.height - r.top - (choice[0] & 64 ? choice[5] % (whole.height - r.top) : 0);
    r.into = image_of(choice[6] < 160 ? 1 + choice[6] / 2 : r.width,
                      choice[7] < 160 ? 1 + choice[7] / 2 : r.height, channels, layout);
    size_t end = kernel_decode(decoder, data, size, &r);
    size_t checked = kernel_decode(decoder, data, size, NULL);
    void *fresh = calloc(1, kernel_decoder_size());
    REQUIRE(checked == kernel_decode(fresh, data, size, NULL));
    free(fresh);
    REQUIRE(!end || end == checked);
    REQUIRE(!checked || decode_with_the_library(data, checked, &stored));
    if (end) {
        Request plain = r;
        plain.orientation = 1;
        plain.into = image_of(r.into.width, r.into.height, channels, layout);
        REQUIRE(kernel_resize(&whole, &plain));
        REQUIRE(!memcmp(memory_of(&plain.into), memory_of(&r.into), bytes_of(&r.into)));
        free(memory_of(&plain.into));
    }
    free(memory_of(&r.into));
    free(stored.pixels);
}

static void compare_encoders(const uint8_t *data, size_t size)
{
    static void *encoders[101]; /* For each quality. */
    const uint8_t *choice = data + size - CHOICES;
    const int width = 1 + choice[2] % 50, height = 1 + choice[3] % 50;
    const int quality = 1 + choice[4] % 100, gain = choice[5] % 2 ? 1 : 1 + choice[5];
    Image mixed = image_of(width, height, 3, BGR), planes = image_of(width, height, 3, PLANAR);
    for (int i = 0; i < 3 * width * height; i++)
        *sample(&planes, i / 3 % width, i / 3 / width, i % 3) = mixed.pixels[i] =
            (uint8_t)least(data[size - 1 - (size_t)i % size] / gain * gain * 2, 255);
    void *library = tjInitCompress();
    uint8_t *file = NULL;
    unsigned long file_size = 0;
    REQUIRE(!tjCompress2(library, mixed.pixels, width, 0, height, TJ_BGR, &file, &file_size, TJ_420,
                         quality, TJ_ACCURATE));
    if (!encoders[quality]) {
        encoders[quality] = malloc(kernel_encoder_size());
        REQUIRE(kernel_prepare_encoder(encoders[quality], file, file_size));
    }
    const uint8_t *wanted = (uint8_t *)memmem(file, file_size, "\xFF\xDA\x00\x0C\x03", 5) + 14;
    const size_t wanted_size = (size_t)(file + file_size - 2 - wanted);
    const size_t room = wanted_size + 32u * choice[6]; /* It asks for two MCUs to spare. */
    uint8_t *scan = malloc(room);
    size_t found = kernel_encode(encoders[quality], &planes, scan, room);
    REQUIRE(found ? found == wanted_size && !memcmp(scan, wanted, found) : choice[6] < 200);
    free(scan);
    tjFree(file);
    tjDestroy(library);
    free(mixed.pixels);
    free(planes.pixels);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size < CHOICES)
        return 0;
    compare_encoders(data, size);
    void *decoder = calloc(1, kernel_decoder_size());
    const uint8_t *end = data + size;
    for (int n = 0; n < MOST_FILES && data < end; n++) {
        const uint8_t *next = memmem(data + 1, (size_t)(end - data - 1), "\xFF\xD8\xFF", 3);
        size = (size_t)((next ? next : end) - data);
        uint8_t *own = memcpy(malloc(size), data, size); /* So that a read past it is noticed. */
        compare_decoders(decoder, own, size);
        free(own);
        data += size;
    }
    free(decoder);
    return 0;
}
