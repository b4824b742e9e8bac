// The shim's messages. They go to a log too, since nobody may look at how a peer's process ended.
#include "internal.h"
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void say(FILE *file, const char *text)
{
    // Not its first argument, which for a scenario is /proc/self/exe.
    char path[512] = "";
    const char *program = readlink("/proc/self/exe", path, sizeof path - 1) > 0 ? basename(path) : "?";
    fprintf(file, "shim: %s under %s: %s\n", program, shim_profile.name, text);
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
