// Counts payload that goes inline, or through memory that is not the application's.
#include "internal.h"
#include <sys/param.h>

bool (*in_application)(uint64_t address);
static unsigned char payload;

void shim_begin_lockstep(bool (*is_applications)(uint64_t address), unsigned char value)
{
    in_application = is_applications, payload = value;
}

void shim_end_lockstep(void)
{
    shim_step(), shim_step();
    in_application = NULL;
}

// A key's low byte is a tag, and the rest an index that rxe hands out in order.
enum { REGIONS = 4096 };
static uint64_t shifts[REGIONS];

void note_region(uint32_t key, uint64_t shift)
{
    shifts[(key >> 8) % REGIONS] = shift;
}

void count_copies(const struct ibv_sge *element, size_t length, bool is_inline)
{
    uint64_t start = element->addr + (is_inline ? 0 : shifts[(element->lkey >> 8) % REGIONS]);
    if (!in_application || (!is_inline && in_application(start)))
        return;
    const unsigned char *bytes = (const unsigned char *)start;
    long run = 0, found = 0;
    for (size_t index = 0; index < MIN(length, element->length); index++) {
        run = bytes[index] == payload ? run + 1 : 0;
        found += run == 8 ? 8 : run > 8;
    }
    COUNT(copied, found);
}
