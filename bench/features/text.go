package main

import (
	"fmt"
	"math/rand/v2"
	"strings"
)

// Records of words and numbers, which gzip shrinks to about a third, as it does a business's JSON.
var corpus = func() string {
	states := []string{"pending", "authorised", "captured", "refunded", "disputed", "settled"}
	var records strings.Builder
	for records.Len() < 4<<20 {
		fmt.Fprintf(&records, "{order: %012x, customer: %d, state: %s, amount: %d.%02d, currency: EUR}, ",
			rand.Int64N(1<<48), rand.IntN(1e6), states[rand.IntN(len(states))], rand.IntN(1e4), rand.IntN(100))
	}
	return records.String()
}()

// text returns a stretch of the corpus, from a new place each time.
func text(size int) string {
	from := rand.IntN(len(corpus) - size)
	return corpus[from : from+size]
}
