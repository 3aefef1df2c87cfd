package plan_test

import (
	"fmt"

	"github.com/gpuring/gpuring/plan"
)

func Example() {
	p := plan.MustParse("flag: park_us=50; rows >= 32: poll")
	fmt.Println(p)

	_, band := p.Band(64)
	fmt.Println(band.Park)

	_, err := plan.Parse("flag:park_us=2ms")
	fmt.Println(err)
	// Output:
	// flag:park_us=50,backstop_us=1000;rows>=32:poll
	// poll
	// gpuring: plan: park_us is in microseconds; for "2ms" write park_us=2000
}
