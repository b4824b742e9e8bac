/* Arithmetic on long double, a type that Rust lacks. Values travel as 16 bytes of any alignment. */

#include <string.h>

_Static_assert(sizeof(long double) == 16, "long double is expected to take 16 bytes");

static long double load(const void *bytes)
{
	long double value;

	memcpy(&value, bytes, sizeof(value));
	return value;
}

/* Replaces a with a + b, a - b or a * b, as sign is '+', '-' or '*', or with 1 for '1'. */
void weft_long_double_apply(char sign, void *a, const void *b)
{
	union { long double value; unsigned char bytes[16]; } result = { .bytes = { 0 } };
	long double x = load(a), y = load(b);

	result.value = sign == '+' ? x + y : sign == '-' ? x - y : sign == '*' ? x * y : 1;
#if defined(__x86_64__)
	/* Only ten bytes carry the value; the rest must not leak this stack to a peer. */
	memset(result.bytes + 10, 0, 6);
#endif
	memcpy(a, result.bytes, sizeof(result.bytes));
}

/* Gives -1, 0 or 1 as a is below, equal to or above b, and 2 if they have no order. */
int weft_long_double_compare(const void *a, const void *b)
{
	long double x = load(a), y = load(b);

	return x < y ? -1 : x == y ? 0 : x > y ? 1 : 2;
}
