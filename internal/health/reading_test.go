package health

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestRead(t *testing.T) {
	const nothing, there, trouble = "nothing", "there", "trouble"
	for name, c := range map[string]struct {
		facts Facts
		want  Reading
		shows string
	}{
		"a cancellation": {Facts{CallerLeft: true, Retryable: true, OutOfTime: true}, Abandoned, nothing},
		"a cancellation just before the deadline": {Facts{CallerLeft: true, TimeNearlyUp: true, CanceledCode: true}, TimedOut, trouble},
		"a closed connection":                     {Facts{Unanswered: true, CanceledCode: true}, Closed, nothing},
		"a balancer's drop":                       {Facts{Dropped: true, NeverSent: true, Retryable: true}, Dropped, nothing},
		"a request that cannot be encoded":        {Facts{Unanswered: true}, Unexplained, nothing},
		"a final code that the client made":       {Facts{NeverSent: true, FinalCode: true}, Unexplained, nothing},
		"a timeout in a hurry":                    {Facts{Retryable: true, OutOfTime: true, Hurried: true}, Hurried, nothing},
		"a hurried wait for a connection":         {Facts{Retryable: true, OutOfTime: true, Hurried: true, NeverSent: true}, Unexplained, nothing},
		"NotFound":                                {Facts{FinalCode: true}, Answered, there},
		"Internal":                                {Facts{}, Erred, there},
		"a server's own Canceled":                 {Facts{CanceledCode: true}, Erred, there},
		"a message over a size limit":             {Facts{RefusalCode: true}, Erred, there},
		"ResourceExhausted":                       {Facts{Retryable: true, RefusalCode: true}, Refused, there},
		"Unavailable":                             {Facts{Retryable: true}, Failed, trouble},
		"Unavailable for a caller in a hurry":     {Facts{Retryable: true, Hurried: true}, Failed, trouble},
		"a broken connection":                     {Facts{Retryable: true, Unanswered: true}, Failed, trouble},
		"a final code that the budget retries":    {Facts{Retryable: true, FinalCode: true}, Failed, trouble},
		"a timeout":                               {Facts{Retryable: true, OutOfTime: true, Unanswered: true}, TimedOut, trouble},
		"a refusal that comes at the deadline":    {Facts{Retryable: true, OutOfTime: true, RefusalCode: true}, TimedOut, trouble},
		"a move away from a silent replica":       {Facts{Moved: true, Retryable: true, OutOfTime: true}, Overtaken, trouble},
		"a failed dial":                           {Facts{Retryable: true, NeverSent: true}, Unreachable, trouble},
		"a wait for a connection that runs out":   {Facts{Retryable: true, NeverSent: true, OutOfTime: true}, Unreachable, trouble},
	} {
		t.Run(name, func(t *testing.T) {
			got := Read(c.facts)
			assert.Equal(t, c.want, got)
			assert.Equal(t, c.shows == there, got.ServerIsThere())
			assert.Equal(t, c.shows == trouble, got.ServerInTrouble())
		})
	}
}
