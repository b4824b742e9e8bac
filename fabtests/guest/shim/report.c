// The shim's messages. They go to a log too, since nobody may look at how a peer's process ended.
#include "internal.h"
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

static void say(FILE *file, const char *text)
{
    fprintf(file, "shim: %s under %s: %s\n", program_invocation_short_name, shim_profile.name, text);
}

static void append(const char *text)
{
    const char *path = getenv("WEFT_SHIM_LOG");
    FILE *log = path ? fopen(path, "ae") : NULL;
    if (log)
        say(log, text), fclose(log);
}

void note_use(void)
{
    static bool noted;
    if (!noted)
        noted = true, append("posts");
}

void violation(const char *format, ...)
{
    char text[256];
    va_list rest;
    va_start(rest, format);
    vsnprintf(text, sizeof text, format, rest);
    va_end(rest);
    say(stderr, text);
    append(text);
    abort();
}
