/* Keeping every lane busy with an image, and taking each image through its chunks. */
#include "kernel.h"

#include "entropy.h"
#include "strips.h"

/* The image in one lane. */
typedef struct {
    Request *request;
    Header header;
    Strips *strips;      /* NULL if the file is only checked. */
    int row, column;     /* Of the chunk's first MCU. */
    int chunk, interval; /* MCUs in the chunk, and from its start to the restart interval's end. */
} Image;

__attribute__((target("arch=x86-64"))) bool kernel_supported(void)
{
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") &&
           __builtin_cpu_supports("bmi2");
}

bool kernel_summarize(const uint8_t *data, size_t size, Summary *summary)
{
    Header h;
    bool taken = read_header(data, size, &h);
    *summary = (Summary){h.width, h.height, h.components, h.has_exif, h.has_metadata};
    return taken;
}

static int least(int a, int b) { return a < b ? a : b; }

/* A chunk ends with its row of MCUs or its restart interval, if not before. */
static bool start_chunk(Entropy *e, int lane, Image *image)
{
    const Header *h = &image->header;
    if (!image->interval) {
        int left = (mcus_down(h) - image->row) * mcus_across(h) - image->column;
        image->interval = h->restart_interval ? least(h->restart_interval, left) : left;
        if (!entropy_start_interval(e, lane, image->interval == left))
            return false;
    }
    image->chunk =
        least(CHUNK_BLOCKS / mcu_blocks(h), least(image->interval, mcus_across(h) - image->column));
    entropy_start_chunk(e, lane, image->chunk * mcu_blocks(h));
    return true;
}

static bool start_image(Entropy *e, int lane, Image *image, Request *request)
{
    *image = (Image){.request = request};
    if (!read_header(request->data, request->size, &image->header) ||
        !entropy_start_scan(e, lane, &image->header) || !start_chunk(e, lane, image))
        return false;
    if (e->only_checks) /* Past this size, unchecked DC differences could overflow an int. */
        return (int64_t)image->header.width * image->header.height < 64000000;
    return (image->strips = strips_create(&image->header, request));
}

/* False when the image has ended, well or badly. */
static bool next_chunk(Entropy *e, int lane, Image *image)
{
    const Header *h = &image->header;
    int16_t *coefficients = entropy_coefficients(e, lane);
    if (!entropy_end_chunk(e, lane, image->chunk * mcu_blocks(h)))
        return false;
    if (image->strips &&
        !strips_add(image->strips, coefficients, image->row, image->column, image->chunk))
        return false;
    if (!(image->interval -= image->chunk) && !entropy_interval_is_used_up(e, lane))
        return false;
    if ((image->column += image->chunk) == mcus_across(h)) {
        image->column = 0;
        image->row++;
    }
    image->request->done = image->row == mcus_down(h);
    image->request->used = (size_t)(e->lanes[lane].next - image->request->data);
    return !image->request->done && start_chunk(e, lane, image);
}

/* Either the requests for pixels, or those for a check. */
static void run_lanes(Request *requests, size_t count, bool only_checks)
{
    Image images[LANES];
    int lanes[LANES], busy = 0; /* The busy ones come first. */
    Entropy *e = entropy_create(only_checks);
    if (!e)
        return;
    for (int lane = 0; lane < LANES; lane++)
        lanes[lane] = lane;
    for (size_t started = 0;;) {
        for (; busy < LANES && started < count; started++)
            if (only_checks == !requests[started].pixels)
                busy += start_image(e, lanes[busy], &images[lanes[busy]], &requests[started]);
        if (!busy)
            break;
        int lane;
        do
            lane = entropy_run(e, lanes, busy);
        while (next_chunk(e, lane, &images[lane]));
        strips_destroy(images[lane].strips);
        int place = 0;
        while (lanes[place] != lane)
            place++;
        lanes[place] = lanes[--busy];
        lanes[busy] = lane;
    }
    entropy_destroy(e);
}

void kernel_decode(Request *requests, size_t count)
{
    size_t checks = 0;
    for (size_t i = 0; i < count; i++) {
        requests[i].done = false;
        checks += !requests[i].pixels;
    }
    if (checks)
        run_lanes(requests, count, true);
    if (checks < count)
        run_lanes(requests, count, false);
}
